"""Arithmetic with a calculator."""
