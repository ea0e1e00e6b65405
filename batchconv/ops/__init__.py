"""Op definitions: type inference, evaluation, traits and TFLite encoding. Import ops from their family's module."""
