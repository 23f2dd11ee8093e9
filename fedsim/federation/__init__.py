"""The Flower apps, the protocols between them, and the engines that run them."""
