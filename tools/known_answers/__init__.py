"""Models whose answer is known, on which the figures of how sturdy refusal is are checked."""
