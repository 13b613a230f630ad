"""Python syntax trees to IR. Internal."""
