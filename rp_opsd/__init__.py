"""RP-OPSD: gated on-policy self-distillation that carries reasoning into another language."""
