"""Derivative rules, and the tangent and adjoint transforms. Internal."""
