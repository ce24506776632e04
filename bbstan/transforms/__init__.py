"""Tree-to-tree transforms of Stan programs. Nothing here runs Stan."""
