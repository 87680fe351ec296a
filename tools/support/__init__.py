"""A customer-service task in the style of tau-bench (Yao et al. 2024)."""
