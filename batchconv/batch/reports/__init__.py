"""The JSON, JUnit and HTML reports of a run, and its comparison with a baseline."""
