"""Any function of whole rows of logits: GEMMs on large chunks, and the function on blocks of a few rows."""
