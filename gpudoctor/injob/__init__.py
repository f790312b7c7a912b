"""What runs inside a user's job: Python 3.8 and the standard library only."""
