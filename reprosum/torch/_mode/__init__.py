"""How reproducible() catches each op and finds its rule."""
