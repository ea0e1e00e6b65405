"""Rules that avoid defects of the runtime component in the module's name. `passes.lowering_rules` lists them."""
