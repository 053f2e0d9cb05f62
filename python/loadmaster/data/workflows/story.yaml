# A story. StreamWise's figures for it equal the podcast's.
base: podcast
