"""Rules that remove no-ops and rewrite equivalent forms as one. `rule_set` lists them."""
