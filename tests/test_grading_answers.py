"""What the grader accepts and rejects, by kind of fault. The verdicts are model-labelled."""

import json

import pandas as pd
import pytest

from thinktrim.grading import Grader, Verdict
from thinktrim.grading.boxes import FINAL_ANSWER, last_box

# Each pair is (the content of a box, the gold).
SAME = {
    "number forms": [
        ("0042", "42"),
        ("42.000", "42"),
        (r"1.5 \times 10^{-9}", "0.0000000015"),
        ("2e3", "2000"),
        (r"-\dfrac34", "-.75"),
        (r"2\tfrac{1}{3}", "7/3"),
        ("2 1/2", "2½"),
        (r"0.1\overline{6}", r"\frac16"),
        ("−7", "-7"),
        ("seven", "7"),
        ("1011", "1011_2"),
    ],
    "rounding to six places": [
        ("0.666667", r"\frac{2}{3}"),
        ("1.4142135623730951", r"\sqrt2"),
        ("0.30000000000000004", "0.3"),
    ],
    "separators": [
        (r"7,\!250,\!000", "7250000"),
        ("12{,}500.5", "12500.5"),
        ("81 000", "81,000"),
        ("3{,}5", "3.5"),
        ("(1,200)", "(1, 200)"),
        ("48,00", "48"),
        (r"1\,250,50 \text{ euros}", "1250.5"),
        ("1.250,50", "1250.5"),
        ("1.450.000", "1450000"),
        ("0,125", r"\frac{1}{8}"),
        ("1,14,200", "114200"),
        ("৭০,০০০", "70000"),
        ("1,5", "5, 1"),
        (r"12 \text{ onces d'eau}", "12"),
    ],
    "units": [
        (r"\$1,250.00", "1250"),
        (r"-\$8", "-8"),
        (r"18 \text{ cm}^2", r"18 \mbox{ square centimeters}"),
        (r"60\,\mathrm{km/h}", "60"),
        (r"9 \text{ m}", "9 metres"),
        ("12 red marbles", "12"),
        (r"\text{dola } 30", r"\$30"),
        (r"\text{Ksh. 4,500}", "4500"),
        ("siku 6", "6 days"),
        (r"\text{asilimia } 20", r"20\%"),
        (r"12.5\%", r"\frac18"),
        ("35", r"35^{\circ}"),
        (r"\text{shilingi milioni } 2", "2,000,000"),
        (r"1.2 \text{ million}", "1200000"),
        (r"6\pi \text{ square feet}", r"6 \pi"),
        (r"7{:}15 \text{ PM}", r"\text{07:15 p.m.}"),
    ],
    "expressions": [
        ("(t+2)(t-5)", "t^2 - 3t - 10"),
        ("3*sqrt(5)/5", r"\frac{3}{\sqrt5}"),
        ("√(3+2√2)", r"1+\sqrt{2}"),
        ("2πr²", r"2 r^2 \pi"),
        ("e^(2*x)", r"e^{2x}"),
        (r"\\frac{\\pi}{3}", r"\pi/3"),
        ("2^{10}", "1024"),
        ("2**10", "1024"),
        (r"\frac{1}{2^{200}}", "4^{-100}"),
        ("0.1x", r"\frac{x}{10}"),
        ("2i + 3", "3+2i"),
        (r"\binom{6}{2}", "15"),
        (r"\frac{\ln 8}{3}", r"\ln 2"),
        (r"\log_2 32", "5"),
        (r"2\sin x\cos x", r"\sin(2x)"),
        (r"\sqrt[3]{54}", r"3\sqrt[3]2"),
        ("2cab", "2abc"),
        ("4(5)", "20"),
        (r"3\binom{5}{2}", "30"),
        (r"\frac{1}{4}80", "20"),
        (r"\log_2(16)", "4"),
        (r"\frac{1}{7} \approx 0.14", "1/7"),
    ],
    "equations": [
        ("k = 6", "6"),
        ("6", "$k=6$."),
        ("4 + 9 = 13", "13"),
        ("a + b = 13", "13"),
        (r"\angle PQR = 50^\circ", "50"),
        ("f(x) = 1 + 2x", "f(x)=2x+1"),
        ("3x - y + 1 = 0", "y = 3x + 1"),
        ("-2x + 4y - 6 = 0", "x - 2y + 3 = 0"),
        ("5 > x", "x < 5"),
        ("0.5 < x < 2", r"\frac12 < x < 2"),
        ("y = 0.5x", "2y = x"),
    ],
    "collections": [
        (r"x = 4 \text{ or } x = -1", "-1, 4"),
        (r"x_1 = 4, x_2 = -1", "-1, 4"),
        (r"\{9, \sqrt4, 5\}", r"2, 5, \text{ and } 9"),
        (r"2 \pm \sqrt3", r"2-\sqrt{3}, 2+\sqrt{3}"),
        ("(3, 4), (0, 1)", r"\{(0,1); (3,4)\}"),
        (r"(0, \pm 2)", "(0,2), (0,-2)"),
        ("a = 2, b = 7", "(2, 7)"),
        ("b = 7, a = 2", "a = 2, b = 7"),
        ("(a, b) = (2, 7)", "(2,7)"),
        (r"\left( 0.5, \sqrt{8} \right]", r"(\frac12, 2\sqrt2]"),
        (r"(4, +\infty) \cup (-\infty, 1)", r"(-\infty,1)\cup(4,\infty)"),
        (r"-1 \leq x < 6", "[-1, 6)"),
        (r"x < 1 \text{ or } x > 4", r"(-\infty,1)\cup(4,\infty)"),
        ("[0, 3]", r"x \in [0,3]"),
        (r"\begin{bmatrix} 1 & 0.5 \\ 0 & 2 \end{bmatrix}", "[1, 1/2; 0, 2]"),
        (r"\begin{pmatrix} 1/2 \\ -3 \end{pmatrix}", r"\begin{pmatrix}0.5\\-3\end{pmatrix}"),
        (r"\frac12\begin{pmatrix} 2 \\ 6 \end{pmatrix}", r"\begin{pmatrix}1\\3\end{pmatrix}"),
        ("17", "016 or 017 (either is accepted)"),
    ],
    "words": [
        ("B", r"\text{(B)}"),
        (r"\textbf{Tuesday}", r"\text{tuesday}"),
        ("C, A", r"\text{A,C}"),
        (r"\text{Yes, one such tiling exists}", "Yes."),
        ("Hapana", r"\text{No}"),
        ("2022", r"The least such \( k \) is 2022."),
        ("31", "The primes $p$ such that $p+1$ is a power are 31."),
        (r"\texttt{top\_up\_failed}", "top_up_failed"),
        (r"\text{北京}", "北京"),
    ],
    "options": [
        (r"\text{(D) } \frac{3}{4}", "D"),
        (r"\mathrm{(D)}\ \frac{3}{4}", "0.75"),
        ("A) -6", "-6"),
        (r"\text{E: none of these}", "(E)"),
        (r"\text{C. Nairobi}", "Nairobi"),
        ("B", r"\textbf{(B) } 7"),
        ("(B) 7.0", "B. 7"),
    ],
    "things counted": [
        (r"9 \text{ ponies}", "9 pony"),
        ("9 ripe mangoes", "9 mangoes"),
        ("paka 9", "9"),
        (r"2.5 \text{ crore}", "25000000"),
        (r"3\text{万}", "30000"),
        ("7千克", "7"),
        ("2 ล้านบาท", "2000000"),
        ("64 рубля", "64"),
        ("₩900", "900"),
        ("฿75", "75 baht"),
        (r"9.8\,\mathrm{m\,s^{-2}}", "9.8"),
        (r"40\,\mathrm{N}", "40"),
        (r"21^\circ\text{C}", "21"),
        ("3rd", "3"),
        (r"21^{\text{st}} \text{ floor}", "21"),
    ],
    "converted units": [
        (r"250 \text{ cm}", r"2.5 \text{ m}"),
        ("1 hour and 20 minutes", "80 minutes"),
        ("t = 2 weeks", "siku 14"),
        ("75 cents", r"\$0.75"),
    ],
    "codes and ratios": [
        ("1999-7-4", "1999-07-04"),
        ("2:4:6", "1:2:3"),
        ("10-3", "7"),
        ("9 - 30", "-21"),
        ("9 - 30", "9-30"),
        ("(2F)_{16}", "2F_{16}"),
    ],
    "presentation": [
        (r"\left[\begin{matrix}5\\6\end{matrix}\right]", r"\begin{pmatrix}5\\6\\\end{pmatrix}"),
        (r"\{t \in \mathbb{R} : t > 4\}", r"(4, \infty)"),
        (r"\{y \mid 0 < y \le 1\}", r"\{x | 0 < x \leq 1\}"),
        (r"\begin{aligned} u &= 3 \\ v &= 8 \end{aligned}", "v = 8, u = 3"),
        (r"\begin{aligned} s &= 3 + 5 \\ &= 8 \end{aligned}", "8"),
        ("(q, p) = (9, 4)", "(p, q) = (4, 9)"),
        ("a) 12; b) 30", "(a) 12, (b) 30"),
        (r"2 < \sqrt5 < 3", r"2, \sqrt{5}, 3"),
        ("729", r"3^6 \text{ or } 729"),
        ("8, 1", r"1, 8 \text{ (in any order)}"),
        ("120", r"4 \cdot 30 = 120"),
        ("40", r"\angle{XYZ} = 40^\circ"),
        ("e", r"\lim_{n \to \infty} a_n = e"),
        (r"\pi \ln 3", r"\pi \log 3"),
    ],
    "conditions": [
        ("g(x) = 3x", r"g(x) = 3x \text{ for all } x \in \mathbb{R}"),
        (r"g(t) = t + 4 \quad \forall t > 0", "g(x) = 4 + x"),
        (r"g(x) \equiv 7", "g(y) = 7"),
        (r"g(n) = bn^2 \text{ for some integer } b", r"g(m) = qm^2, q \in \mathbb{Z}"),
        (r"g(b) = a + b \text{ where } a \text{ is a constant}", "g(a) = a + c"),
        (r"\text{The solutions are the functions } g(x) = 5 \text{ and } g(x) = x", "g(x) = x, 5"),
        (r"g(x) = 1 \text{ for all } x \text{ or } g(x) = -x \text{ for all } x", "-x, 1"),
        (r"\text{All integers } n \text{ with } n \neq 3", r"n \ne 3"),
        (r"n = 4j \text{ for some integer } j \ge 2", r"n = 4k \text{ where } k \geq 2"),
        (r"\{(1, p) \text{ for prime } p, (4, 4)\}", r"(4, 4), (1, p) \text{ for any prime } p"),
        (
            r"\begin{cases} n & \text{if } n > 2 \\ 0 & \text{otherwise} \end{cases}",
            r"n \text{ if } 2 < n, \text{ and } 0 \text{ otherwise}",
        ),
    ],
    "existence": [
        (r"\text{There are no such primes}", r"\text{No solution}"),
        (r"\text{No such tiling exists}", "There does not exist a tiling by 12 dominoes."),
        (r"\emptyset", "No real solutions"),
        (r"\text{Such a colouring exists.}", "Yes"),
        ("No", "It is impossible to tile the board."),
        ("Yes", "Yes, the sequence is bounded."),
    ],
}
DIFFERENT = {
    "tiny and huge": [
        ("0.0000001", "0.0000002"),
        ("0", "10^{-20}"),
        ("0.000000", r"\frac{1}{3000000}"),
        ("2^{-90}", "2^{-91}"),
        (r"\frac{\pi}{10^{30}}", r"\frac{\pi}{10^{31}}"),
        (r"\frac{x}{7^{50}}", r"\frac{x}{7^{51}}"),
        ("(1, 5^{-70})", "(1, 5^{-71})"),
        ("x < 5^{-70}", "x < 5^{-71}"),
        ("2^{2000}+1", "2^{2000}+3"),
        (r"10^{200}+\sqrt2", r"10^{200}+\sqrt3"),
        ("90071992547409931.0", "90071992547409930"),
    ],
    "separators": [("5,5", "5"), ("1, 5", "1.5"), ("(1,5)", "1.5"), ("2,125", "2.125")],
    "other languages' words": [(r"2 \text{ millones}", "2"), (r"\text{mehr als } 5", "5")],
    "rounding": [("0.67", "2/3"), ("3.14", r"\pi"), ("0.1234567", "0.1234568"), ("0.254", "0.25")],
    "hedges": [
        (r"5 \text{ or } 6", "6"),
        (r"5 \text{ or more}", "5"),
        (r"\text{at least } 5", "5"),
        (r"\text{not } 5", "5"),
        (r"\text{zaidi ya } 5", "5"),
        (r"\pm 5", "5"),
        ("x > 5", "5"),
        (r"x \neq 5", "5"),
        (r"x = 4 \text{ or } x = 5", "5"),
        (r"x \text{ is } 4 \text{ and } y \text{ is } 5", "5"),
        ("16, 17", "016 or 018 (either is accepted)"),
        (r"\text{Yes, or no}", "Yes"),
        ("No idea", "No"),
    ],
    "units": [
        (r"5 \text{ cm}", r"5 \text{ m}"),
        ("dakika 5", "5 hours"),
        ("5m", "5"),
        ("2d", "2"),
        ("4 abc", "4"),
        (r"5 \text{ million}", "5"),
        (r"5 \text{ squared}", "5"),
        (r"5\text{i}", "5"),
        (r"0.5\%", "0.5"),
        ("52_8", "52_9"),
        ("A5_{11}", "A5_{12}"),
        ("52_8 + 1", "53"),
        ("4:30", "2:15"),
        ("4:30 am", "4:30 pm"),
    ],
    "expressions": [
        ("2 3", "6"),
        ("2 3", "23"),
        ("|x|", "x"),
        ("4(5)", "9"),
        ("(4)(5)", "9"),
        ("R - 2r", "r - 2R"),
        (r"\frac{1}{0}", r"\frac{2}{0}"),
        (r"3 + \text{something}", "3"),
        (r"\frac{1}{2} + \nonsense", r"\frac12"),
    ],
    "equations": [
        ("y = 3", "x = 3"),
        ("2x = 8", "8"),
        (r"b = \approx 2", r"b = \approx 3"),
        ("1", "x + y = 1"),
        ("1 < 2", "1 < 3"),
        ("1.5 < 2", "1.5 < 3"),
        ("0.5 < x < 2", "0.6 < x < 2"),
        ("x^2 = -1", "x^2 = -4"),
        (r"x \le 5", "x < 5"),
    ],
    "collections": [
        ("4", r"4 \text{ or } -1"),
        ("1, 2", "1, 1, 2"),
        ("(1, 2)", "1, 2"),
        (r"\{1, 2\}", "(1, 2)"),
        ("(3, 1, 2)", "(1, 2, 3)"),
        ("(1,200)", "1200"),
        ("7, 2", "a = 2, b = 7"),
        ("a = 7, b = 2", "a = 2, b = 7"),
        (r"1 < x \le 2", "(1, 2)"),
        (r"\begin{pmatrix}1&2\\3&4\end{pmatrix}", r"\begin{pmatrix}1&3\\2&4\end{pmatrix}"),
    ],
    "words": [("B", "C"), (r"\text{listen}", r"\text{silent}"), ("Yes", "No"), ("DCB", "BCD")],
    "names": [(r"card\_lost", "pin_lost"), ("top_up_failed", "pop_up_failed")],
    "options": [
        ("(A) 7", "(B) 7"),
        ("(A) 7", "(A) 8"),
        ("(A) 7", "8"),
        (r"\text{(A) 7 or (B) 8}", "A"),
        (r"\text{(A) 7 or 8}", "7"),
        ("(A), (B)", "A"),
        ("(A)(B)", "A"),
        ("A:B", "A"),
    ],
    "things counted": [
        ("9 red pens", "9 blue pens"),
        ("9 goats", "9 dollars"),
        ("paka 9", "mbwa 9"),
        ("Ann wins 3", "Bob wins 3"),
        (r"\text{Player A wins}", r"\text{Player A loses}"),
        ("₦40", r"\$40"),
        (r"6 \text{ lakh}", "6"),
        ("6万", "6"),
        ("6 тысяч", "6"),
        ("6个以上", "6"),
        ("负6", "6"),
        (r"21^\circ C", r"21^\circ F"),
        ("3rd power", "3"),
    ],
    "converted units": [
        (r"250 \text{ cm}^2", r"2.5 \text{ m}^2"),
        ("120 per minute", "2 per hour"),
        ("1000 grams", "1 meter"),
        ("2 hours", "120"),
        ("1 hour 20 minutes", "20 hours 1 minute"),
    ],
    "codes and ratios": [
        ("2001-09-11", "1981"),
        ("3/4/2020", "6/8/2020"),
        ("7-2", "6-1"),
        ("3-4", "-1"),
        ("1:2:3", "1:3:2"),
        ("AB12", "BA12"),
        ("(101)_2", "101_3"),
    ],
    "presentation": [
        (r"\{n \in \mathbb{Z} : n > 4\}", r"(4, \infty)"),
        ("(q, p) = (4, 9)", "(p, q) = (4, 9)"),
        ("a) 30; b) 12", "(a) 12, (b) 30"),
        (r"3 < 2 < 5", "2, 3, 5"),
        ("1", r"\rho \cos\theta = 1"),
        (r"\ln 3", r"\log_2 3"),
    ],
    "conditions": [
        ("g(t) = x", "g(x) = x"),
        (
            r"g(x) = 2 \text{ for all } x \in \mathbb{R}",
            r"g(x) = 3 \text{ for all } x \in \mathbb{R}",
        ),
        ("g(x) = ax", "g(x) = bx"),
        (r"2k \text{ for some integer } k", "2n"),
        (
            r"g(x) = cx \text{ where } c \text{ is real}",
            r"g(x) = c \text{ where } c \text{ is real}",
        ),
        (r"g(x) = cx \text{ for integer } c", r"g(x) = cx \text{ for real } c"),
        (r"g(x) = cx \text{ for } c > 0", r"g(x) = cx \text{ for } c < 0"),
        ("g(x) = x + d", r"g(x) = x + d \text{ for } d \ge -5"),
        (r"n \text{ for even } n", "n"),
        (r"1 \text{ if } x > 0", "1"),
        (
            r"1 \text{ for odd } n, 2 \text{ for even } n",
            r"2 \text{ for odd } n, 1 \text{ for even } n",
        ),
        (
            r"mn \text{ for odd } m \text{ and even } n",
            r"mn \text{ for even } m \text{ and odd } n",
        ),
        (r"g(x) = x \text{ for all } x \text{ or } g(x) = 0", "g(x) = x"),
        (r"5 \text{ for all } n, \text{ or } 6", "5"),
        (r"g(x) = x \text{ for all } x \text{ or } -x", "g(x) = x"),
        (r"\text{all even } n \ge 4", r"\text{all odd } n \ge 4"),
        (r"\text{all even } n \ge 4", r"n \ge 4"),
    ],
    "existence": [
        (r"\text{No solutions except the trivial one}", "No solution"),
        (r"\text{No such prime exists}", "Yes"),
        (r"\text{Such a map exists only if it is odd}", "Yes"),
        ("Yes", "Yes, with $n = 5$."),
        ("Yes, Ann wins", "Yes, Bob wins"),
        ("It is impossible for Ann to win", "It is impossible for Bob to win"),
    ],
}
# Each triple is (a whole response, the gold, the verdict).
RESPONSES = [
    (r"<think>\boxed{1}</think>So \boxed{2}.", "2", True),
    (r"\boxed{2}</think>I am not sure.", "2", False),
    (r"<think>So \boxed{2}.", "2", False),
    (r"</think>\boxed{2}<think>Wait", "2", False),
    (r"\boxed{2}, no: \boxed{\frac{1}{", "2", False),
    (r"It is $\boxed{3}$ or $\boxed{4}$.", "4", False),
    (r"\boxed{3} \boxed{4}", "4", False),
    (r"\(x = \boxed{3}\) and \(x = \boxed{4}\)", "4, 3", True),
    ("\\[\\boxed{3}\\]\n\\[\\boxed{3}\\]", "3", True),
    (r"\boxed{2}", r"$\boxed{2}$", True),
    ("3/4", "0.75", True),
    ("He pays 3 * 6 = 18 dollars.", "18", True),
    ("First 3 * 6 = 18.\nTherefore, she earns $1,800 at the farmers' market.", "1800", True),
    ("The cost after 3 days is $21.", "21", True),
    ("The cost after 3 days is $21.", "3", False),
    ("Tom has 5 pens and 3 cups.", "3", False),
    ("The answer is: 12. That took 3 steps.", "12", True),
    ("**Answer:** 12", "12", True),
    ("**Final Answer**\n\nThe total is **12**.", "12", True),
    ("Half of 24 is 12.\n#### 12", "12", True),
    ("Kwa hivyo, jibu ni shilingi 46.", "46", True),
    ("The day is Monday.", r"\text{Monday}", True),
    ("7 is prime", "11 is prime", False),
    ("The answer is not 12.", "12", False),
    ("I do not think the answer is 12.", "12", False),
    ("The answer is 11 or 12.", "12", False),
    ("We count the crates.\nThere are 14", "14", False),
    ("Subtracting 9 gives\n\\[\n14", "14", False),
    ("We count the crates.\n14", "14", True),
    ("We have 14 crates, and then", "14", False),
    ("", "", False),
    # Working under a heading.
    ("**Answer:**\n\n1. Each tray has 2 * 6 = 12.\n2. So the total is 36.", "36", True),
    ("**Answer:**\n\n1. Each tray has 2 * 6 = 12.\n2. So the total is 36.", "1", False),
    ("Answer: Ann has 5 pens. She buys 4. Now she has 9 pens.", "5", False),
    ("Answer: Ann has 5 pens. She buys 4. Now she has 9 pens.", "9", True),
    ("Jibu:\n2 + 3 = 5\n5 * 4 = 20.", "20", True),
    ("Answer:\n2 + 3 = 5\nNext we multiply 5", "5", False),
    ("Answer: x = 5\nCheck: 2 * 5 = 10.", "5", True),
    ("Answer: x = 5. This is because 2 * 5 = 10.", "10", False),
    ("Answer: 5 pens\nShe began with 3.", "5", True),
    ("Answer:\n- 3\n- 8", "8, 3", True),
    ("Answer:\n- 3\n- 8", "-3", False),
    ("Answer:\nWe have the following.\n3 + 4 = 7.", "7", True),
    # What surrounds an unboxed answer.
    ("The answer is 9, since 3 * 3 = 9.", "9", True),
    ("The answer is 9 because 27 / 9 = 3.", "3", False),
    ("The answer is D. Option B ignores friction.", "D", True),
    ("The answer is J. K. Rowling", "J. K. Rowling", True),
    ("Answer: `17` 🎉", "17", True),
    ("The answer is __17__.</s>", "17", True),
    ("Answer: 2*3*4", "24", True),
    ("So she has 17 pens. Let me know if that helps!", "17", True),
    ("#### 1,700\nThat was 3 steps.", "1700", True),
    ("#### 1. Add them\nThe sum is 17.", "17", True),
    ("<answer>\n\\frac{1}{2}\n</answer> Done in 3 steps.<|eot_id|>", "0.5", True),
    (r"\boxed{3} <answer>4</answer>", "3", False),
    (r"<answer>\boxed{4}</answer>", "4", True),
    ("The answer is 9, which is wrong.", "9", False),
    # Several boxes.
    (r"\boxed{3}, or maybe the answer is \boxed{4}", "4", False),
    (r"It is $\boxed{3}$, not $\boxed{4}$.", "3", True),
    (r"The answer is not \boxed{4}.", "4", False),
    (r"It is \boxed{3}. Or maybe it is \boxed{4}.", "4", False),
    (r"\boxed{3}, though it could be \boxed{4}", "4", False),
    (r"The width is \boxed{3} and the height is \boxed{4}.", "3, 4", True),
    ("1. First root: $\\boxed{3}$\n2. Second root: $\\boxed{4}$", "4, 3", True),
    ("- Each: $\\boxed{3}$\n- Total: $\\boxed{12}$", "12", True),
    (r"We get \boxed{3}, or rather \boxed{4}.", "4", True),
    (r"The side is \boxed{3}, and so the area is \boxed{9}.", "9", True),
    (r"It is \boxed{12}, which is option \boxed{C}.", "C", True),
    (r"\boxed{7}, written within `\boxed{}`.", "7", True),
    (r"\boxed{7}. No, the answer is \boxed{}", "7", False),
]


@pytest.fixture(scope="module")
def grader():
    with Grader(cpu_seconds=0.7) as grader:
        yield grader


def cases(kinds):
    return [pytest.param(*pair, id=f"{kind}: {pair[0]}") for kind in kinds for pair in kinds[kind]]


@pytest.mark.parametrize(("answer", "gold"), cases(SAME))
def test_accepts(grader, answer, gold):
    assert grader.grade([(rf"So \boxed{{{answer}}}.", gold)]) == [Verdict(True)]


@pytest.mark.parametrize(("answer", "gold"), cases(DIFFERENT))
def test_rejects(grader, answer, gold):
    assert grader.grade([(rf"So \boxed{{{answer}}}.", gold)]) == [Verdict(False)]


@pytest.mark.parametrize(("response", "gold", "correct"), RESPONSES)
def test_reads_the_answer_that_a_response_commits_to(grader, response, gold, correct):
    assert grader.grade([(response, gold)]) == [Verdict(correct)]


@pytest.mark.parametrize(
    "before",
    [
        r"It is \boxed{3} or",
        "The roots are:\n- \\boxed{3}\n-",
        r"\boxed{3}, or maybe \boxed{\frac{1}{",
        "I do not think the answer is 3",
        "<answer>3</answer>",
        "<answer>3",
        "<think>3</think>3<think>Wait, 3",
    ],
)
def test_a_forced_answer_outranks_whatever_came_before(grader, before):
    forced, empty = before + FINAL_ANSWER + "4}", before + FINAL_ANSWER + "}"
    verdicts = grader.grade([(forced, "4"), (forced, "3"), (forced, "3, 4"), (empty, "3")])
    assert [verdict.correct for verdict in verdicts] == [True, False, False, False]


def test_real_replies_keep_their_verdicts(grader, shared):
    traces = pd.read_parquet(shared / "data/smollm3_sweep/traces.parquet")
    right = traces[traces.correct]
    verdicts = grader.grade(zip(right.text, right.gold, strict=True))
    assert verdicts == [Verdict(True)] * len(right) != []


@pytest.mark.parametrize("answer", ["{" * 21 + "1" + "}" * 21, "0+" * 500 + "1"])
def test_past_the_limits_on_size_only_the_same_text_is_accepted(grader, answer):
    boxed = rf"\boxed{{{answer}}}"
    assert grader.grade([(boxed, "1"), (boxed, answer)]) == [Verdict(False), Verdict(True)]


def test_known_faults_of_other_graders(grader, shared):
    lines = (shared / "cases/grading.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    verdicts = grader.grade((row["response"], row["answer"]) for row in rows)
    graded = zip(rows, verdicts, strict=True)
    assert [row for row, verdict in graded if verdict.correct != row["expected"]] == []


def published_golds(data):
    for path in [*data.glob("polymath/*/*.parquet"), *data.glob("traces/*.parquet")]:
        yield from pd.read_parquet(path).answer
    for path in data.glob("afrimgsm/*/test.tsv"):
        yield from pd.read_csv(path, sep="\t", dtype=str).answer
    for path in [*data.glob("gsm8k/*.jsonl"), data / "math/math500_test.jsonl"]:
        answers = pd.read_json(path, lines=True, dtype=False).answer
        yield from answers.str.split("#### ").str[-1]
    yield from pd.read_csv(data / "mgsm/mgsm_sw.tsv", sep="\t", dtype=str, header=None)[1]
    yield from pd.read_csv(data / "aime/AIME_Dataset_1983_2024.csv", dtype=str).Answer
    yield from pd.read_parquet(data / "grading/labelled_answers.parquet").gold
    solutions = pd.read_json(data / "swahili_train/translated_swa.json").solution
    yield from solutions.str.split("#### ").str[-1]
    solutions = pd.read_parquet(data / "math/math_train_sample.parquet").solution
    yield from filter(None, map(last_box, solutions))


def test_every_published_gold_equals_itself(grader, shared):
    golds = sorted(set(map(str, published_golds(shared / "data"))))
    boxed = [(rf"So \boxed{{{gold}}}.", gold) for gold in golds]
    # A gold whose own braces do not balance cannot be put in a box.
    pairs = [(gold, gold) for gold in golds] + [pair for pair in boxed if last_box(pair[0])]
    verdicts = grader.grade(pairs)
    assert len(pairs) > 4000
    assert [pair for pair, each in zip(pairs, verdicts, strict=True) if not each.correct] == []
