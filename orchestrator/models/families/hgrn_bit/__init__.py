"""HGRN-Bit, the MatMul-free language model (Zhu et al., 2024), as a transformers model.

The config, the model and its layers are saved with each such model, so they import only torch, transformers and
`recurrence`.
"""
