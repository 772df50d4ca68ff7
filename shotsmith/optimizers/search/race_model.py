"""What Race believes of every set, tried or not: a Gaussian process over sets, with an effect for each item."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from .checks import Demos, Trial

KD, KL, KU, KI = 0.4, 0.2, 0.15, 0.25
AD, AL, AU, AI = 0.4, 0.2, 0.15, 0.25
TAU = 0.18
ATAU = 0.35
SMOOTH = 0.2
BAL = 0.5
BALSD = 0.15
COV = 0.15
COVSD = 0.1
PULL = 0.5
TW = 0.5
SIZE = 0.002


class Belief(NamedTuple):
    means: np.ndarray
    deviations: np.ndarray
    spread: float


class Table:
    def __init__(self, rows, cols, values):
        self.rows, self.cols = rows, cols
        W = np.zeros((rows.max() + 1, cols.max() + 1))
        W[rows, cols] = 1
        self.W = W
        self.n = W.sum(0)
        self.centre = values.mean(0)
        v = values - self.centre
        sums = np.zeros((W.shape[1], v.shape[1]))
        np.add.at(sums, cols, v)
        within = v - (sums / self.n[:, None])[cols]
        total = (v**2).sum(1).mean()
        self.noise = ((within**2).sum() + total) / (len(v) - W.shape[1] + 1) + 1e-9
        lam = self.noise / max(total - self.noise, 0.2 * self.noise)
        self.P = np.diag(W.sum(1)) - (W / (self.n + lam)) @ W.T
        self.h = np.zeros((len(W), v.shape[1]))
        np.add.at(self.h, rows, v - (sums / (self.n + lam)[:, None])[cols])

    def posterior(self, K, diag, prior):
        n = len(self.P)
        G = np.linalg.inv(np.eye(n) + self.P @ K[:n])
        return self.centre + prior + K @ (G @ (self.h - self.P @ prior[:n])), np.maximum(
            diag - ((K @ (G @ self.P)) * K).sum(1), 0
        )


def believe(
    results: dict[Trial, tuple[float, float, int]], sets: Sequence[Demos], pool_labels, item_labels, lengths
) -> Belief:
    index = {d: i for i, d in enumerate(sets)}
    trials = [t for t in results if t[0] in index]
    rows = np.array([index[t[0]] for t in trials])
    it = np.array([t[1] for t in trials])
    cols = np.unique(it, return_inverse=True)[1]
    n = rows.max() + 1
    scores, margins, answers = np.array([results[t] for t in trials]).T
    answers = answers.astype(int)
    scores = (scores - scores.min()) / (np.ptp(scores) or 1)
    y = scores
    known = np.isfinite(margins)
    if known.sum() > 1 and SMOOTH:
        m = margins[known]
        y = y.copy()
        y[known] += agreement(scores[known], m > 0) * (expit(m / (SMOOTH * m.std() + 1e-9)) - (m > 0))
    X = np.zeros((len(sets), len(pool_labels)), np.float32)
    size = np.array([len(d) for d in sets])
    X[np.repeat(np.arange(len(sets)), size), np.concatenate(sets)] = 1
    C = max(pool_labels.max(), item_labels.max(), answers.max()) + 1
    counts = X @ np.eye(C)[pool_labels]
    shared = (X @ X[:n].T) / np.sqrt(size[:, None] * size[:n])
    freq = np.bincount(item_labels, minlength=C) / len(item_labels)
    share = np.sqrt(counts / size[:, None])
    share -= share[:n].mean(0)
    sq = (share**2).sum(1)
    dist = sq[:, None] + sq[:n] - 2 * share @ share[:n].T
    lab = np.exp(-dist / (4 * sq[:n].mean() + 1e-9)) * 2
    same = shared > 0.999
    I = np.eye(len(sets), n)
    table = Table(rows, cols, y[:, None])
    feats = [np.log(size)]
    mu = [0.02]
    sd = [0.03]
    if C > 1:
        feats.append((counts > 0) @ (freq + 1 / C) / 2)
        mu.append(COV)
        sd.append(COVSD)
        if (answers >= 0).any() and BAL:
            gold = item_labels[it]
            A = Table(rows, cols, (np.eye(C)[answers] - np.eye(C)[gold]) * (answers >= 0)[:, None])
            Ka = ATAU**2 * (AD * shared + AL * lab + AU * same + AI * I + 4)
            da = ATAU**2 * (AD + 2 * AL + AU + AI + 4)
            P = np.bincount(answers[answers >= 0], minlength=C) / len(answers)
            pull = share * np.sqrt((P + freq) / 2 * (1 - (P + freq) / 2)) * 2
            pull -= pull.mean(1, keepdims=True)
            GP = np.linalg.solve(np.eye(n) + A.P @ Ka[:n], np.hstack([A.P @ pull[:n], A.h]))
            nz = A.noise / min(C - 1, 5)
            beta = ((pull[:n] * GP[:, C:]).sum() / nz + PULL / 0.09) / ((pull[:n] * GP[:, :C]).sum() / nz + 1 / 0.09)
            ex, var = A.posterior(Ka, da, beta * pull)
            off = np.sqrt((ex**2).sum(1) + var * A.noise)
            ag = agreement(scores, answers == gold)
            feats.append(-off)
            mu.append(BAL * ag)
            sd.append(BALSD)
    F = np.stack(feats, 1)
    F = F - F[:n].mean(0)
    prior = (F @ mu)[:, None] * min(1, table.noise**0.5 / 0.3)
    K0 = KD * shared + KL * lab + KU * same + KI * I + 4
    d0 = KD + 2 * KL + KU + KI + 4
    L = np.linalg.cholesky(K0[:n])
    d, V = np.linalg.eigh(L.T @ table.P @ L)
    z = V.T @ L.T @ table.h[:, 0]
    grid = np.linspace(-3, 4, 29)
    t2 = (TAU * np.exp(TW * grid)) ** 2
    w = softmax(
        0.5 * (t2[:, None] * z**2 / table.noise / (1 + t2[:, None] * d) - np.log1p(t2[:, None] * d)).sum(1)
        - 0.5 * grid**2
    )
    tau = w @ np.sqrt(t2)
    Fs = F * sd / 0.35
    mean, var = table.posterior(tau**2 * K0 + Fs @ Fs[:n].T, tau**2 * d0 + (Fs**2).sum(1), prior)
    mean = mean[:, 0]
    if np.ptp(size):
        cost = X @ lengths
        mean = mean - SIZE * cost / (lengths.mean() or 1)
    return Belief(mean, np.sqrt(var * table.noise), tau * table.noise**0.5 * min(1, (1 - scores.mean()) / 0.3))


def agreement(scores, right):
    return float(np.clip(np.cov(scores, right, bias=True)[0, 1] / (right.var() + 1e-9), 0, 1))
