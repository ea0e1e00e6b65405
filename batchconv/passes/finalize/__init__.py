"""The passes and checks between the last legalization and the writer."""
