"""The record of each model call, and of exactly what it sent."""
