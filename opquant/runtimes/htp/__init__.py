"""Qualcomm's HTP, through ExecuTorch's compiler passes and Qualcomm's compiler and simulator. Private."""
