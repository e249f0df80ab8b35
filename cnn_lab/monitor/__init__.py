"""Each block is measured once; the summaries and the health verdict read the same numbers."""
