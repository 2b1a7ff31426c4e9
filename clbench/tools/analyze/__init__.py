"""How gating and stabilisation interact: figure 3 and section 4.7 of Masse et al. 2018."""
