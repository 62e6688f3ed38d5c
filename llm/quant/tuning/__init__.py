"""How much each layer's rounding hurts, and the choice of formats under a budget."""
