# Records R's model.matrix for fixed and random formulas: Rscript record.R [number of random formulas]
# Writes table.csv, fixed.tsv and random.tsv. A line has a formula, its number of aliased columns,
# and the inner product of each column with `weight`.
library(splines)
set.seed(1)
n <- 40
table <- data.frame(
  a = round(runif(n, 1, 9), 1), b = sample(2:6, n, TRUE), x = round(rnorm(n), 2), dose = sample(c(5, 10, 20), n, TRUE),
  f = sample(c("p", "q", "r"), n, TRUE), g = sample(c("no", "yes"), n, TRUE), drv = sample(c("4", "f", "r"), n, TRUE),
  flag = runif(n) > 0.5, weight = round(runif(n, 1, 2), 4)
)
write.csv(table, "table.csv", row.names = FALSE)
table <- read.csv("table.csv", stringsAsFactors = TRUE)

fixed <- c(
  "I((a>3)+(b>3))", "log(a, b)", "I(log(a)+1+b)", "log(a, 2)", "log(a, base=10)", "log(base=2, x=a)", "poly(a, 2, raw=TRUE)",
  "poly(a, degree=3, raw=T)", "poly(a, 4)", "I(-a^2)", "I(2^-b)", "I(a^b^0.5)", "I(a**2)", "I(-x %% 3)", "I(x %/% 0.3)",
  "I(a>3 & b>3)", "I(a>3 | !b>3)", "I(-(a>3))", "I((a>3)-(b>3))", "I(flag+flag)", "0 + flag", "x:flag", "(a > 3)*x",
  "I(f == 'q')", "I(drv != \"4\")", "sin(2*pi*a)", "exp(flag)", "scale(a, scale=FALSE)", "scale(a, center=FALSE)",
  "scale(a, 2, 3)", "I(scale(a)^2)", "I((a - mean(a))/sd(a))", "bs(a, df=5)", "bs(a, 4, degree=2)", "bs(a, knots=c(6, 3))",
  "bs(a, df=5, intercept=TRUE)", "bs(a, Boundary.knots=c(0, 10))", "C(f, contr.sum)*g", "0 + C(f, contr.sum)",
  "relevel(f, ref='r')", "factor(f, levels=c('r', 'p', 'q'))", "factor(dose, levels=c(20, 5, 10))", "factor(a > 3)",
  "as.factor(dose)", "as.numeric(flag):x", "f:g", "0 + f:g", "f/g/x", "(f + g)/x", "x %in% f", "(a + b + f)^2 - a:b",
  "(a + f + g + x)^3", "-1 + f", "f + -1", "f - 1 + 1", "0 + f - 0", "(0 + f) + g", "x:f + x:g", "a:x + x:f", "f:x + g - 1",
  "b:a + a", "a + I(2*a)", "dose + factor(dose)", "I(log(b, 2) == 2)", "log1p(a) + log2(a) + sqrt(abs(x)) + cos(x) + log10(b)"
)
variables <- c("a", "b", "x", "f", "f", "g", "g", "flag", "factor(dose)", "factor(drv)", "log(a)", "poly(x, 2)", "I(b > 3)")
draw_formula <- function(depth) {
  if (depth == 0 || runif(1) < 0.15) return(sample(variables, 1))
  text <- paste(draw_formula(depth - 1), sample(c("+", "+", "+", ":", ":", "*", "/", "%in%", "-"), 1), draw_formula(depth - 1))
  sample(c(text, paste0("(", text, ")"), paste0("(", text, ")^2")), 1, prob = c(0.6, 0.3, 0.1))
}
count <- as.integer(c(commandArgs(TRUE), 200)[1])
random <- replicate(count, paste0(sample(c("", "", "0 + "), 1), draw_formula(sample(1:3, 1, prob = c(1, 5, 2)))))

describe_design <- function(text) {
  X <- model.matrix(as.formula(paste("~", text)), table)
  if (ncol(X) > n) return(NULL)
  paste(text, ncol(X) - qr(X)$rank, paste(signif(colSums(X * table$weight), 9), collapse = " "), sep = "\t")
}
writeLines(unlist(lapply(fixed, describe_design)), "fixed.tsv")
writeLines(unlist(lapply(unique(random), describe_design)), "random.tsv")
