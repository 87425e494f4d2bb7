"""The format of published weights, in which a version holds only what has changed since the one before."""
