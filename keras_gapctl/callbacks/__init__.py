"""Keras callbacks: they hand readings to laws and apply the decisions."""
