"""Paddle's and Paddle-Lite's formats."""
