"""One picture of a recording, a small writer for each format, and the profile and the check."""
