"""The part of Scorewright that runs models. It runs inside a runtime, and its modules are not a public API."""
