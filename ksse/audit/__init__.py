"""`ksse audit`: the paper's claims, measured over several seeds, with computed verdicts."""
