"""Rules for the layers and losses of neural networks."""
