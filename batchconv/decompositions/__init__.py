"""Operations that LiteRT has no builtin for, composed from ops that it has. Readers and rules share them."""
