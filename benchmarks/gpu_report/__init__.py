"""`make gpu-report`: what one idle GPU can show of Scorewright, in minutes and with no network."""
