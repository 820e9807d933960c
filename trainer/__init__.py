"""The part of Scorewright that computes. It runs inside a runtime, and its modules are private."""
