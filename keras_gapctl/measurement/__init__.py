"""The saddle gap, the samples, the updates and the data, as numbers. Nothing here decides."""
