"""Concept manifolds and few-shot error, after "Neural Representational Geometry of Concepts in
Large Language Models".
"""
