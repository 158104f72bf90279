"""The public functions on logits. Each checks its arguments and calls an op, on deferred and ordinary logits alike."""
