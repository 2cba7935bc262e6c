"""The steps in the folder of a `Run`: which there are, and which of them are sound and finite."""
