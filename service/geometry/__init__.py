"""One frame's arithmetic: from pins to spacings and elongation. It uses no I/O and no clock."""
