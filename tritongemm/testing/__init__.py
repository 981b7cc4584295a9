"""References and error bounds, for the tests and for the commands that check results."""
