"""Pure laws of the saddle-gap controller."""
