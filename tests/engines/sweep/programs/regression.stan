data { int N; vector[N] x; vector[N] y; array[N] int g; }
parameters { vector[2] a; real b; real<lower=0> s; }
model { y ~ normal(a[g] + b * x, s); }
