"""One folder for each outside system, and `weights` for the streams that several of them share."""
