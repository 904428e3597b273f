"""The intervention engine: edits to the residual stream, and what is read off the model under them."""
