from tzoo.ops.attention.plan import AttentionPlan

__all__ = ["AttentionPlan"]
