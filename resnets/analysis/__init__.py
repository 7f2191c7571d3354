"""Gradient flow, unit ablation, saliency maps and comparisons of learning curves."""
