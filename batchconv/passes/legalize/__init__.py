"""Rules that replace ops for which the target has no kernel. `passes.lowering_rules` lists them."""
