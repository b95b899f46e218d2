"""`bench --simulate`: real rounds of real models, charged what they would cost on another device."""
