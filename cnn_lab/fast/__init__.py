"""The fast path: quicker equivalents of the plain code, all chosen in `accelerate`."""
