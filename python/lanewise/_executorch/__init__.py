"""Lowering for ExecuTorch. lanewise.executorch is its public face."""
