"""An accumulator's bins."""
