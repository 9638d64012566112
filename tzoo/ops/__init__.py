"""Fast computation beneath the blocks: products, fused losses and custom gradients."""
