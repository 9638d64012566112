from tzoo.blocks.plain_parts import unread_positions

__all__ = ["unread_positions"]
