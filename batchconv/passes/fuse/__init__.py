"""Rules that replace several ops by one, or reorder ops to enable that. `rule_set` lists them."""
