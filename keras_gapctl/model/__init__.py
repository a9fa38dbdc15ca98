"""`AdversarialModel` and the loop that trains it."""
